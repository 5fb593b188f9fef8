"""The stages that decide what runs when."""
