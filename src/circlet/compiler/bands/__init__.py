"""Running layers a band of rows at a time, so that the tensors between them are never whole."""
