"""A change of MIG layout on a live node: the label, busy slices, the cordon and the Events."""
