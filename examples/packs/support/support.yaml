system_prompt: |
  You handle refunds for a shop. Look an order up before you refund it.
opening_message: Hello! Which order can I help with?
tools: [find_order, refund]
middleware: [hide_cards]
budgets: {max_steps: 6}

llm:
  provider: mock
  script:
    - tool_calls: [{name: find_order, args: {order_id: A-1001}}]
    - tool_calls: [{name: refund, args: {order_id: A-1001, amount: 120}}]
    - text: I have dealt with order A-1001.
