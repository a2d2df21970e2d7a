"""The built-in operations as `torch.library` operators, with their outputs' shapes and their derivatives."""
