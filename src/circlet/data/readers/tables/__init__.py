"""Tables, from their cells to inputs and labels."""
