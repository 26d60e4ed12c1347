# The front desk. Once it has handed a customer on, their next messages go straight to that agent.
description: Finds out what a customer needs, and who can help.
system_prompt: |
  You greet a shop's customers, and answer simple questions. Pass anything about an order on.
opening_message: Hello! What can I help with?
handoffs: [support]
guardrails: [{cap_id: "greentic:guardrail/injection"}]

# How a run waits is up to the agent that the request names. support.yaml explains these.
on_park: wait
on_text_while_parked: side_turn
on_busy: interrupt
park_timeout: 259200

llm:
  provider: mock
  script:
    - tool_calls: [{name: transfer_to_support}]
    - text: Is there anything else that I can help with?
