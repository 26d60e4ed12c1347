# The customer confirms a new address in their own chat. A real model would also transfer when it can't help.
description: Changes of address, which the customer confirms.
system_prompt: You help with deliveries. Pass anything else to a person.
tools: [find_order, change_address]
human_handoff: true

llm:
  provider: mock
  script:
    - text: I can send your tea to your office instead.
      tool_calls: [{name: change_address, args: {order_id: A-1002, address: "1 Harbour Street, Oslo"}}]
    - text: Is there anything else that I can do for your delivery?
