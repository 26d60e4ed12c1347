clerk: &clerk
  tools: [look, refund, pay]
  middleware: [recite]
  on_park: wait
  on_text_while_parked: side_turn
  llm:
    provider: mock
    script:
      - {tool_calls: [{name: look}], delay: 0.03}
      - {tool_calls: [{name: refund, args: {amount: 120}}], delay: 0.03}
      - &pay {tool_calls: [{name: pay, args: {step: 1}}], delay: 0.03}
      - &done {text: Done., delay: 0.03}
hasty:
  <<: *clerk
  park_timeout: 1
exporter:
  tools: [export, pay]
  middleware: [recite]
  on_park: wait
  llm: {provider: mock, script: [{tool_calls: [{name: export}]}, *pay, *done]}
sleeper:
  tools: [nap, pay]
  middleware: [recite]
  on_park: wait
  llm: {provider: mock, script: [{tool_calls: [{name: nap}]}, *pay, *done]}

# Its first model is the harness's own, which often fails.
wavering:
  tools: [pay]
  middleware: [recite]
  limits: {llm_retry_attempts: 1}
  llm:
    provider: openai
    model: gpt-4o-mini
    fallbacks:
      - {provider: mock, script: [*pay, {tool_calls: [{name: pay, args: {step: 2}}]}, *done]}

# Each has a sub-agent make one write, and then makes the other itself.
manager:
  tools: [{agent: cashier}, pay]
  middleware: [recite]
  llm:
    provider: mock
    script: [{tool_calls: [{name: ask_cashier, args: {task: Pay.}}]}, *pay, *done]
cashier:
  tools: [pay]
  llm: {provider: mock, script: [{tool_calls: [{name: pay, args: {step: 2}}], delay: 0.03}, *done]}
supervisor:
  <<: *clerk
  tools: [{agent: refunder}, pay]
  llm:
    provider: mock
    script: [{tool_calls: [{name: ask_refunder, args: {task: Refund.}}]}, *pay, *done]
refunder:
  tools: [refund]
  llm: {provider: mock, script: [{tool_calls: [{name: refund, args: {amount: 120}}]}, *done]}
