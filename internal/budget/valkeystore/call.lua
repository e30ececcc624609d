-- The second half of the script: the steps of one call, each applied at most once.

local function reply(status, outcome, previous)
  local out = {status, clock, outcome, state.paused or '', previous}
  for i, c in ipairs(counters) do out[5 + i] = c.value or encode(c) end
  return out
end

local previous = 0
do
  local last = call('GET', LAST)
  if last then
    local at
    previous, at = unpack_('<d', last)
    if previous >= seq then return reply('repeated', last:sub(at), previous) end
  end
end
if stale then return {'stale', clock} end
-- Scripts do not roll back, so one that fails from here on must not run again.
local LAST_SECONDS = 30 * 24 * 3600
call('SET', LAST, pack('<d', seq), 'EX', LAST_SECONDS)

-- An owner is a gateway's hash of requests in flight. The first is the caller's.
local owners = {}
for i = 1, read('<I4') do owners[i] = KEYS[read('<I4')] end

local steps, verdicts, moves, admitted = {}, {}, {}, false
local tallies, chunks = {}, {{count = 0}, {count = 0}}

-- close: the steps that follow settle some requests of a flight, and are skipped
-- if another gateway has settled them first.
steps[1] = function()
  local owner, id, old, new, skip = read('<I4I4c0I4c0I4c0I4')
  if call('HGET', owners[owner], 'head:' .. id) ~= old then
    position = position + skip
  elseif new == '' then
    call('HDEL', owners[owner], 'head:' .. id, 'body:' .. id)
  else
    call('HSET', owners[owner], 'head:' .. id, new)
  end
end

-- release: take some use, and some of what is held, out of the slot of a charge.
steps[2] = function()
  local c, name, madeAt, low, high, heldLow, heldHigh = read('<I4ddI4i4I4i4')
  c = counters[c]
  local s, i = find(c, name, madeAt)
  if not s then return end
  s.low, s.high = plus(s.low, s.high, -low, -high)
  s.heldLow, s.heldHigh = plus(s.heldLow, s.heldHigh, -heldLow, -heldHigh)
  if sign(s.low, s.high) == 0 then remove(c, i) else touch(c, i) end
end

local function readDating()
  local c, name, madeAt, fades, window = read('<I4dddI4')
  return find(counters[c], name, madeAt) or {expires = name, fades = fades, window = window}, counters[c]
end

-- excess: book more in the window of an earlier charge.
steps[3] = function()
  local like, c = readDating()
  book(c, like, read('<I4i4'))
end

-- A test is ALWAYS, NEVER, or that the net use is no more than a threshold.
local ALWAYS, NEVER = 1, 2
local function readCharge()
  local t, c, maxKeys, test, mostLow, mostHigh, low, high, member, memberFits = read('<I4I4dBI4i4I4i4dB')
  return {table = tables[t], counter = counters[c], maxKeys = maxKeys, test = test, mostLow = mostLow, mostHigh = mostHigh,
    low = low, high = high, costs = low + high > 0, member = member, memberFits = memberFits == 1}
end

-- judge picks the charge's counter, and returns whether it fits and what Go must know.
local OVERFLOWED, KNOWN = 1, 2
local function judge(charge)
  if not charge.counter then return charge.test == ALWAYS, 0 end
  local c = counterFor(charge.counter, charge.maxKeys)
  local flags = c == charge.counter and 0 or OVERFLOWED
  charge.target = c
  local fits = charge.test == ALWAYS
  if not fits and charge.test ~= NEVER then
    local low, high = net(c)
    fits = sign(low - charge.mostLow, high - charge.mostHigh) <= 0
  end
  if charge.member ~= 0 and (fits or charge.memberFits) then
    for _, s in ipairs(c.slots) do
      if s.member == charge.member and wall < s.expires then return true, flags + KNOWN end
    end
  end
  return fits, flags
end

-- move: book a charge in the window of an earlier one, if it fits.
steps[4] = function()
  local like = readDating()
  local charge = readCharge()
  local fits, flags = judge(charge)
  if fits and charge.costs then
    claim(charge.target)
    book(charge.target, like, charge.low, charge.high)
  end
  moves[#moves + 1] = string.char(fits and 1 or 0, flags)
end

local function admit(charge)
  local c, t, low, high = charge.target, charge.table, charge.low, charge.high
  if t.refused ~= '' then set(t.refused, nil) end
  if c and charge.member ~= 0 then
    claim(c)
    for i = #c.slots, 1, -1 do
      local s = c.slots[i]
      if s.member == charge.member then
        if wall < s.expires then low, high = s.low, s.high end
        remove(c, i)
      end
    end
    append(c, t, charge.member, low, high)
  elseif c and charge.costs then
    claim(c)
    local netLow, netHigh = net(c)
    local s = c.taking
    if s then
      s.low, s.high = plus(s.low, s.high, low, high)
    else
      s = book(c, t, low, high)
      c.taking = s
    end
    s.heldLow, s.heldHigh = plus(s.heldLow, s.heldHigh, low, high)
    c.low, c.high = netLow + low, netHigh + high
  end
end

-- requests: judge some requests that are alike, and charge each to all its
-- limits or to none. Each gets a byte, and then one for each of its charges.
local BYTES = {[0] = '\0', '\1', '\2', '\3'}
local ADMITTED, PAUSED = BYTES[1], BYTES[2]
steps[5] = function()
  local times, reserving, count = read('<I4BI4')
  local charges = {}
  for i = 1, count do charges[i] = readCharge() end
  for _ = 1, times do
    local at, all = #verdicts + 1, true
    verdicts[at] = BYTES[0]
    for i = 1, count do
      local fits, flags = judge(charges[i])
      all, verdicts[at + i] = all and fits, BYTES[flags]
    end
    if reserving == 1 and state.paused then
      verdicts[at] = PAUSED
    elseif reserving == 1 and all then
      verdicts[at], admitted = ADMITTED, true
      for i = 1, count do admit(charges[i]) end
    end
  end
end

-- journal: add entries to a shelf.
steps[6] = function()
  local shelf, count, entries = read('<BI4I4c0')
  local chunk = chunks[shelf]
  chunk[#chunk + 1], chunk.count = entries, chunk.count + count
end

local function added(packed, low, high)
  local oldLow, oldHigh = 0, 0
  if packed then oldLow, oldHigh = unpack_('<I4i4', packed) end
  return pack('<I4i4', plus(oldLow, oldHigh, low, high))
end

-- tally: add to a field of the history, and perhaps to one of the state.
steps[7] = function()
  local field, total, low, high = read('<I4c0I4c0I4i4')
  tallies[field] = added(tallies[field], low, high)
  if total ~= '' then set(total, added(state[total], low, high)) end
end

-- set: set or delete a field of the state.
steps[8] = function()
  local field, value = read('<I4c0I4c0')
  set(field, value ~= '' and value or nil)
end

-- grant: add negative use.
steps[9] = function()
  local c, low, high = read('<I4I4i4')
  local t = counters[c].table
  append(counters[c], {expires = t.grantExpires, fades = t.fades, window = t.window}, 0, low, high)
end

-- clear: remove all use, and keep the grants.
steps[10] = function()
  local c = counters[read('<I4')]
  for i = #c.slots, 1, -1 do
    if c.slots[i].high >= 0 then remove(c, i) end
  end
end

-- carry: date anew the slots of another window that counted at some moment.
steps[11] = function()
  local c, at, expires, fades = read('<I4ddd')
  c = counters[c]
  for i, s in ipairs(c.slots) do
    if s.window ~= c.table.window and at < s.expires then
      s.window, s.expires, s.fades = c.table.window, expires, fades
      touch(c, i)
    end
  end
end

-- tidy: after the counters are saved, delete what has faded or is too old.
local tidy, horizon, cap = false, 0, read('<d')
steps[12] = function() tidy, horizon = true, read('<d') end

-- adopt: replace the slots that came from another ledger.
steps[13] = function()
  local c, name, window, count = read('<I4dI4I4')
  c = counters[c]
  for i = #c.slots, 1, -1 do
    if c.slots[i].name == name then remove(c, i) end
  end
  for _ = 1, count do
    local expires, life, member, low, high = read('<dddI4i4')
    append(c, {name = name, expires = expires, fades = running + life, window = window}, member, low, high)
  end
end

input, position = ARGV[2], 1
while position <= #input do steps[read('<B')]() end

local SWEEP, more = 1000, false
for _, t in ipairs(tables) do
  save(t)
  if tidy then
    local faded = call('ZRANGE', t.fading, '-inf', running, 'BYSCORE', 'LIMIT', 0, SWEEP)
    delete(t, faded)
    more = more or #faded == SWEEP
  end
end

for field, tally in pairs(tallies) do
  if call('HSET', HISTORY, field, added(call('HGET', HISTORY, field), unpack_('<I4i4', tally))) == 1 then expire(HISTORY) end
end

-- A chunk of the journal has the id <serial>-<number of entries>. Past the cap, a
-- little more than is due is dropped, so that most calls drop nothing.
do
  local counts = {unpack_('<dd', state.entries or pack('<dd', 0, 0))}
  for shelf, chunk in ipairs(chunks) do
    if chunk.count > 0 then
      call('XADD', SHELVES[shelf], string.format('%.0f-%d', serial, chunk.count), 'at', integer(wall), 'entries', table.concat(chunk))
      if counts[shelf] == 0 then expire(SHELVES[shelf]) end
      counts[shelf] = counts[shelf] + chunk.count
    end
  end
  local over = counts[1] + counts[2] > cap
  for shelf = 2, 1, -1 do
    local dropped = 0
    while (over or tidy) and counts[shelf] > 0 do
      local oldest = call('XRANGE', SHELVES[shelf], '-', '+', 'COUNT', 1)[1]
      if not oldest then
        counts[shelf] = 0
      elseif over and counts[1] + counts[2] > cap - cap / 1000 or tonumber(oldest[2][2]) < horizon and dropped < SWEEP then
        call('XDEL', SHELVES[shelf], oldest[1])
        counts[shelf], dropped = counts[shelf] - oldest[1]:match('%d+$'), dropped + 1
      else
        break
      end
    end
    more = more or dropped >= SWEEP
    if tidy and counts[shelf] > 0 then expire(SHELVES[shelf]) end
  end
  set('entries', pack('<dd', counts[1], counts[2]))
end

-- The head of a flight says when it was charged, and which requests are open.
local head = {pack('<ddd', serial, wall, running)}
for i, t in ipairs(tables) do head[i + 1] = pack('<ddI4', t.expires, t.fades, t.window) end
head = table.concat(head) .. table.concat(verdicts)
if admitted then
  local id = integer(seq)
  call('HSET', owners[1], 'head:' .. id, head, 'body:' .. id, ARGV[3])
  call('PEXPIRE', owners[1], integer(keepFor), 'NX')
end
for i, owner in ipairs(owners) do
  if not (i == 1 and admitted) and call('EXISTS', owner) == 0 then
    call('ZREM', OWNERS, owner)
  elseif i == 1 and (call('ZADD', OWNERS, serial, owner) == 1 or tidy) then
    expire(OWNERS)
    expire(owner)
  end
end

set('clock', clock)
do
  local fields = {}
  for field in pairs(changed) do
    if state[field] then
      fields[#fields + 1] = field
      fields[#fields + 1] = state[field]
    else
      call('HDEL', STATE, field)
    end
  end
  call('HSET', STATE, unpack(fields))
end
local outcome = pack('<I4c0', #head, head) .. table.concat(moves)
call('SET', LAST, pack('<d', seq) .. outcome, 'EX', LAST_SECONDS)
return reply(created and 'created' or more and 'more' or 'done', outcome, previous)
