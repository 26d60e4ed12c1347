description: Orders, returns and refunds.
system_prompt: |
  You handle refunds for a shop. Look an order up before you refund it.
  If goods have to come back first, await their return.
  Ask the researcher about the shop's rules. Hand back whatever isn't about an order.
opening_message: Hello! Which order can I help with?
tools: [find_order, refund, await_return, {agent: researcher}]
handoffs: [triage]
budgets: {max_steps: 10}  # The researcher's steps count too.

memory: {long_term: true}          # It may save facts about input.user_id, for later conversations.
redact: [card, secret]             # These reach neither the model nor Redis.
guardrails: [{cap_id: "greentic:guardrail/injection"}]
conversational: true               # It may end the conversation, so that its flow moves on.

on_park: wait                    # The flow hears once, when the refund has been paid or refused.
on_text_while_parked: side_turn  # "Any news?" is answered, and the approval still stands.
on_busy: interrupt               # "Wait, wrong order" stops a refund that hasn't begun.
park_timeout: 259200             # A supervisor has three days.

pricing: {input_per_mtok: 0.15, output_per_mtok: 0.6}  # Only a model that isn't known needs it.
llm:
  provider: mock
  script:
    - text: I am sorry to hear that. Let me look at your order.
      tool_calls: [{name: find_order, args: {order_id: A-1001}}]
      <<: &like_a_model {delay: 0.2, tokens_in: 900, tokens_out: 30}
    - tool_calls: [{name: ask_researcher, args: {task: "May an order of 120 be refunded?"}}]
      <<: *like_a_model
    - tool_calls: [{name: refund, args: {order_id: A-1001, amount: 120}}]
      <<: *like_a_model
    - text: I have done what I can for order A-1001.
      <<: *like_a_model
