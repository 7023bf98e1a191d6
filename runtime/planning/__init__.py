"""From a network and its input shapes to plain data that says what runs where."""
