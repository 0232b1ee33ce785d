"""Every use of Ray's private API. tests/cluster/test_internals.py shows which of them a new Ray has broken."""
