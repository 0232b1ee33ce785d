"""Any of ESPnet's enhancement models, unchanged. It needs ESPnet installed, and no `step`."""

from argparse import Namespace

from espnet2.tasks.enh import EnhancementTask

from raytrain import Task


class Enhance(Task):
    def build_model(self):
        # The options are the config's model sections: encoder, separator, criterions and so on.
        defaults = vars(EnhancementTask.get_parser().parse_args([]))
        return EnhancementTask.build_model(Namespace(**{**defaults, **self.options}))
