system_prompt: You help with orders.
tools: [{tool_name: refund, approval: true}]
llm:
  provider: mock
  script:
    - {tool_calls: [{name: refund, args: {order: A-1001}}], tokens_in: 30, tokens_out: 10}
    - {text: "It left the warehouse this morning, and should be with you tomorrow.", tokens_in: 40, tokens_out: 15}
