"""The forms in which files hold a model's card: Circlet's own entry, and those of other tools.

A reader gives what its form states, and adds to `problems` whatever it had to leave aside.
"""
