# The agents that need what earlier releases lack.
treasurer:
  tools: [payout, pay]
  middleware: [recite]
  on_park: wait
  llm:
    provider: mock
    script:
      - {tool_calls: [{name: payout}]}
      - &pay {tool_calls: [{name: pay, args: {step: 1}}], delay: 0.03}
      - &done {text: Done., delay: 0.03}
wirer:
  tools: [wire, pay]
  middleware: [recite]
  llm: {provider: mock, script: [{tool_calls: [{name: wire}]}, *pay, *done]}
quitter:
  middleware: [recite]
  llm: {provider: mock, script: [{tool_calls: [{name: withdraw_request}]}, *done]}

keeper:
  attachments: true
  tools: [pay]
  middleware: [recite]
  memory: {long_term: true}
  llm:
    provider: mock
    script:
      - {tool_calls: [{name: save_memory, args: {fact: secret-fact}}], delay: 0.03}
      - *pay
      - {tool_calls: [{name: pay, args: {step: 2}}], delay: 0.03}
      - *done
recaller:
  middleware: [recite]
  memory: {long_term: true}
  llm: {provider: mock, script: [Hello.]}

# These have only the harness's own model. One waits out its outages, and the other fails at once.
patient:
  attachments: true
  tools: [pay]
  middleware: [recite]
  llm: &only {provider: openai, model: gpt-4o-mini}
flaky:
  tools: [pay]
  middleware: [recite]
  limits: {llm_retry_attempts: 1, provider_wait: 0}
  llm: *only

# With no hook, its text is streamed as the model writes it.
narrator:
  tools: [pay]
  llm: *only

proven:
  <<: &teller
    tools: [pay]
    middleware: [recite]
    llm: {provider: mock, script: [*pay, {tool_calls: [{name: pay, args: {step: 2}}]}, *done]}
  rollout: {to: candidate, percent: 30}
candidate: *teller
