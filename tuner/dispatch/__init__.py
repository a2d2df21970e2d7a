"""From a call to a choice, for any target: the launch cache, the lookup of winners, the miss policy, and recording."""
