"""`tuner bench`: the operations beside their peers and the ceilings, on this GPU."""
