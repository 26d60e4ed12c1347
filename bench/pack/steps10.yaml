system_prompt: You help with orders.
tools: [find]
limits: {max_iter: 10}
llm:
  provider: mock
  script:
    - {tool_calls: [{name: find, args: {order: A-1001}}]}
