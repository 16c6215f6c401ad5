"""A deployment's `out`, which has a model for each version: which of them to serve, and which to remove.

`decide.py` has the policy, `rollback.py` a user's choice, and `tags.py` what the dataset must keep for them.
"""
