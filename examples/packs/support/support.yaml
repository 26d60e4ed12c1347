system_prompt: |
  You handle refunds for a shop. Look an order up before you refund it.
  If goods have to come back first, await their return.
opening_message: Hello! Which order can I help with?
tools: [find_order, refund, await_return]
middleware: [hide_cards]
budgets: {max_steps: 6}

on_park: wait                    # The flow hears once, when the refund has been paid or refused.
on_text_while_parked: side_turn  # "Any news?" is answered, and the approval still stands.
on_busy: interrupt               # "Wait, wrong order" stops a refund that hasn't begun.
park_timeout: 259200             # A supervisor has three days.

llm:
  provider: mock
  script:
    - tool_calls: [{name: find_order, args: {order_id: A-1001}}]
    - tool_calls: [{name: refund, args: {order_id: A-1001, amount: 120}}]
    - text: I have dealt with order A-1001.
