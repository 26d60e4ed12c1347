system_prompt: You help with orders.
tools: []
llm:
  provider: mock
  script:
    - {text: "It left the warehouse this morning, and should be with you tomorrow.", tokens_in: 40, tokens_out: 15, delay: 0.2}
