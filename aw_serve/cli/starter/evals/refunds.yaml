# yaml-language-server: $schema=../.schemas/case.json
# `aw-serve eval cases` puts these messages to the agent's model. No tool is called: each result is given here.
- name: a large refund waits for approval
  agent: support
  turns:
    - user: My kettle is faulty. Please refund all of A-1001.
      results: {find_order: {paid: 120}}
      expect:
        calls: [find_order, {name: refund, args: {amount: 120}}]
        outcome: approval_required
    - approve: true
      results: {refund: {refunded: 120}}
      expect: {outcome: ok}
