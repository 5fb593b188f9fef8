"""The stages that decide what lies where."""
