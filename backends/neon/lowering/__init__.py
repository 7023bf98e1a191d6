"""The machinery that turns core layers into steps: views, fusion, chains and linking."""
