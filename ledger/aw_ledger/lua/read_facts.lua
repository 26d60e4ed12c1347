-- See `Notebook.facts`.
-- uses: facts

local found = {}
for i, fact in ipairs(facts_newest_first()) do found[i] = {fact.text, fact.position} end
expire(keys.facts, FACTS_MS)
return answer {facts = found, changed_at = tonumber(redis.call('HGET', keys.facts, ''))}
