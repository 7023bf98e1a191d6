"""Networks and plans on disk: the .armlet format, which the compile cache uses too. See docs/deploying.md."""
