system_prompt: Be brief.
tools: [look, put, pay, block]
middleware: [mirror]
llm:
  provider: mock
  script:
    - {text: Done., tokens_in: 40, tokens_out: 4}
limits: {daily_token_cap_per_tenant: 80}
