"""How fast a job goes, which ranks slow it down, and where its ranks stand. Nothing here changes a verdict."""
