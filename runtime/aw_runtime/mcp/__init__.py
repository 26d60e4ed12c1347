"""Tools from MCP servers. Imported only by packs that have one."""
