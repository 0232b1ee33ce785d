"""Everything that the output of `Task.prepare` may depend on, besides the record."""

import inspect
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from hashlib import sha256
from types import CodeType, FunctionType, ModuleType
from typing import Any

from raytrain.data.cache import stamps
from raytrain.task import Task

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_PLAIN = (str, bytes, int, float, complex, bool, type(None))


def task_key(task: Task) -> str:
    """Follows the options and the files that they name, and the code that `prepare` and `__init__` can reach.

    A change to the model alone keeps the cache, and so does a comment.
    """
    digest = sha256()
    for piece in _Walk(type(task)).task(task):
        digest.update(piece if isinstance(piece, bytes) else repr(piece).encode())
    return digest.hexdigest()


class _Walk:
    """Goes through values and the user's own code. What is installed counts by its name and version."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.seen: dict[int, Any] = {}  # holds each value, so that its id is not used again
        self.own = {base.__module__ for base in cls.__mro__ if base not in (Task, object)}

    def task(self, task: Task) -> Iterator[Any]:
        self.seen[id(task)] = task
        yield from self.value(vars(task))
        for name in ("prepare", "__init__"):
            yield from self.member(name)

    def member(self, name: str) -> Iterator[Any]:
        for base in self.cls.__mro__:
            if base not in (Task, object) and name in vars(base):
                yield from self.value(vars(base)[name])

    def value(self, value: Any) -> Iterator[Any]:
        if isinstance(value, (*_PLAIN, os.PathLike)):
            yield repr(value)
            if isinstance(value, str | os.PathLike) and os.path.isfile(value):  # a vocabulary, a tokeniser's model
                yield stamps([os.path.abspath(value)])
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            yield from self.compound(value)

    def compound(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Mapping):
            for key in sorted(value, key=repr):
                yield from self.value(key)
                yield from self.value(value[key])
        elif isinstance(value, list | tuple | set | frozenset):
            yield len(value)
            for each in value if isinstance(value, list | tuple) else sorted(value, key=repr):
                yield from self.value(each)
        elif isinstance(value, CodeType):
            yield value.co_code, value.co_names
            yield from self.value(value.co_consts)
        elif isinstance(value, ModuleType | type | FunctionType):
            yield from self.code(value)
        elif inner := [
            getattr(value, name) for name in ("__func__", "fget", "func", "__wrapped__") if hasattr(value, name)
        ]:
            yield from self.value([inner, getattr(value, "args", None), getattr(value, "keywords", None)])
        else:
            yield from self.value(type(value))
            if hasattr(value, "__array__"):
                yield _pickled(value.tolist() if hasattr(value, "detach") else value)
            elif self.is_own(sys.modules.get(type(value).__module__)):
                yield from self.value(getattr(value, "__dict__", None))
            elif type(value).__module__ in ("re", "decimal", "fractions", "datetime") or isinstance(value, range):
                yield repr(value)

    def code(self, value: Any) -> Iterator[Any]:
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        if not self.is_own(module):
            package = sys.modules.get(getattr(module, "__name__", "").partition(".")[0])
            yield value.__name__, str(getattr(package, "__dict__", {}).get("__version__"))
            yield from self.value(getattr(value, "__dict__", {}).get("__wrapped__"))
        elif isinstance(value, type):
            yield from self.value(
                [value.__bases__, {k: v for k, v in vars(value).items() if k not in ("__module__", "__firstlineno__")}]
            )
        elif isinstance(value, FunctionType):
            names = sorted(_names(value.__code__))
            yield from self.value([value.__code__, value.__defaults__, value.__kwdefaults__])
            cells = inspect.getclosurevars(value).nonlocals if value.__closure__ else {}
            reached = [cell for name, cell in cells.items() if name != "__class__"]
            reached += [value.__globals__[name] for name in names if name in value.__globals__]
            reached += [sys.modules[name] for name in names if self.is_own(sys.modules.get(name), default=False)]
            while reached:
                each = reached.pop()
                if isinstance(each, ModuleType) and self.is_own(each) and (id(each), id(value)) not in self.seen:
                    self.seen[id(each), id(value)] = each  # type: ignore[index]
                    reached += [vars(each)[name] for name in names if name in vars(each)]
                yield from self.value(each)
            for name in names:
                yield from self.member(name)

    def is_own(self, module: ModuleType | None, default: bool = True) -> bool:
        if module is None:
            return default
        file = getattr(module, "__file__", None)
        return (
            module.__name__ in self.own
            or module.__name__ == "__main__"
            or bool(file and not file.startswith(_INSTALLED))
        )


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return b""
