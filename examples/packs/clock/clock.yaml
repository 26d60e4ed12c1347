# Its tool comes from an MCP server: pip install mcp-server-time
system_prompt: You tell the time.
mcp_servers:
  time: {command: [mcp-server-time]}
tools:
  - extension_id: mcp:time
    tool_name: get_current_time
    usage_note: Use an IANA name for the time zone.

llm:
  provider: mock
  script:
    - tool_calls: [{name: get_current_time, args: {timezone: Europe/Oslo}}]
    - text: I looked up the time in Oslo.
