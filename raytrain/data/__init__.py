"""From sources to ready batches: the index says what there is, the plan what goes where, and blocks read it."""
