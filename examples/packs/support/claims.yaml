# A refund of over 1,000 needs two members of finance: see who_approves in tools.py.
description: Large refunds, which two members of finance approve.
system_prompt: You handle claims for damaged goods.
tools: [find_order, refund]

llm:
  provider: mock
  script:
    - text: I am sorry that your espresso machine was damaged.
      tool_calls: [{name: refund, args: {order_id: A-1003, amount: 1450}}]
    - text: I have done what I can for order A-1003.
