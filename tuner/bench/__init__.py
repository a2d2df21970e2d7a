"""The measurements of `tuner bench`: each operation against torch and against this GPU's ceilings."""
