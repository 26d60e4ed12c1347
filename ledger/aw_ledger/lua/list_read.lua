-- Reads a list of runs, newest first, from after a given run. See `RunLists.read`.
-- `session`, `agent` and `tenants` are text that a label must contain.

local function has(label, text)
  return string.find(label, text, 1, true)
end

-- Several runs may have the score of the one that the last page ended with.
local function first_rank()
  local higher = redis.call('ZCOUNT', keys.list, '(' .. args.after, '+inf')
  local first = higher
  for tie, label in ipairs(redis.call('ZRANGE', keys.list, args.after, args.after, 'BYSCORE', 'REV')) do
    if has(label, args.after_run .. ' ') == 1 then first = higher + tie end
  end
  return first
end

local function matches(label)
  if args.session and not has(label, args.session) then return false end
  if args.agent and not has(label, args.agent) and has(label, '/') then return false end
  for _, tenant in ipairs(args.tenants) do
    if has(label, tenant) then return true end
  end
  return #args.tenants == 0
end

local first = first_rank()
local labels, found, seen = redis.call('ZRANGE', keys.list, first, first + args.most - 1, 'REV'), {}, 0
while seen < #labels and #found < args.count do
  seen = seen + 1
  if matches(labels[seen]) then found[#found + 1] = {labels[seen], redis.call('ZSCORE', keys.list, labels[seen])} end
end
return answer {
  found = found, last_label = labels[seen], last_score = labels[seen] and redis.call('ZSCORE', keys.list, labels[seen]),
  is_end = seen == #labels and seen < args.most,
}
