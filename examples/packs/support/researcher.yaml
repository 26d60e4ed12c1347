# A sub-agent: it sees only the task that it is given, and its reply is the result of that call.
description: Answers questions about the shop's rules for delivery, returns and refunds.
system_prompt: Answer from the passages that you are shown, and say so if they don't tell.
knowledge: {path: help, top_k: 3}  # The model is shown the passages that best match the task.

llm:
  provider: mock
  script:
    - text: An order may be refunded in full. Over 100, a supervisor has to approve it.
