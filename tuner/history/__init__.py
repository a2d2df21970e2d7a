"""Interprets stored trials for the present code: finds a problem's winners, or ranks candidates if it has none."""
