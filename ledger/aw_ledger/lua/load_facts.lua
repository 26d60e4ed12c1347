-- Adds the record's facts to an owner's, as its oldest. See `Notebook.load_facts`.
-- uses: facts

if redis.call('HGET', keys.facts, '') then return {} end
local forgotten, facts, seen = redis.call('HGET', keys.owner, 'forgotten') or '', facts_newest_first(), {}
for _, fact in ipairs(facts) do seen[fact.text] = true end
for _, fact in ipairs(args.facts) do
  if #facts < MAX_FACTS and not seen[fact.text] and fact.position >= forgotten then facts[#facts + 1] = fact end
end
for i, fact in ipairs(facts) do
  redis.call('HSET', keys.facts, fact.text, digits(#facts + 1 - i) .. ' ' .. fact.position)
end
redis.call('HSET', keys.facts, '', digits(math.max(now, args.changed_at + 1)))
expire(keys.facts, FACTS_MS)
return {}
