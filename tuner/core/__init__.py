"""What can be tuned: operations, problems, families, instances, rules and plans. All of it is data."""
