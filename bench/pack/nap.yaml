tools: [nap]
llm:
  provider: mock
  script:
    - {tool_calls: [{name: nap}], tokens_in: 30, tokens_out: 10}
    - {text: "Good morning.", tokens_in: 40, tokens_out: 3}
