-- A worker's leases, and the check-ins that keep them in use. check_in.rs has the format. cache.rs puts this file in
-- front of cache.lua, which knows what it returns as `leases`.
local leases = {}

-- A lease is used only within TRUST_MS of the last check-in that confirmed its pod. A busy worker checks in a little
-- earlier, so that its other requests need not ask meanwhile.
local TRUST_MS, CHECK_IN_AFTER_MS, RETRY_MS, TIMEOUT_MS, MAX_RENEWALS = 5000, 4000, 1000, 500, 5000

-- A lease is an array: its pod, its end, when a use renews it, its session's tag, and the text that renews it.
local POD, ENDS, RENEW_AT, SESSION, RENEWAL = 1, 2, 3, 4, 5

-- By tag. Each has `confirmed`, which is nil once its leases are void, the end of its last lease, and the leases that
-- wait to be renewed.
local pods, renewal_count, last_check_in = {}, 0, 0

local function extend(lease, now)
  local pod, length = lease[POD], tonumber(string.match(lease[RENEWAL], "^%d+"))
  lease[ENDS], lease[RENEW_AT] = now + length, now + length / 2
  pod.last_end = math.max(pod.last_end, now + length)
end

local function void_pod(tag, pod)
  pod.confirmed = nil
  if pods[tag] == pod then
    pods[tag] = nil
  end
end

-- After the clock has been set back, nothing tells how much this worker has missed.
local function forget_old_pods(now)
  for tag, pod in pairs(pods) do
    if now >= pod.last_end or now < pod.confirmed then
      void_pod(tag, pod)
    end
  end
end

-- The lease in that part of a grant, if it has one.
function leases.accept(text, now)
  local tag, renewal, session = string.match(text, "^(%x+):(%d+:(%x+):.*)$")
  if not tag then
    return nil
  end
  if not pods[tag] then
    forget_old_pods(now)
    pods[tag] = { confirmed = now, last_end = 0, renewals = {} }
  end
  local lease = { pods[tag], 0, 0, tonumber(session, 16), renewal }
  extend(lease, now)
  return lease
end

function leases.needs_check_in(lease, now)
  local confirmed = lease[POD].confirmed
  return confirmed and (now >= confirmed + CHECK_IN_AFTER_MS or now < confirmed) and now < lease[ENDS]
    and math.abs(now - last_check_in) >= RETRY_MS
end

-- Returns whether a request may be routed by the lease now.
function leases.use(lease, now)
  local pod = lease[POD]
  if not pod.confirmed or now < pod.confirmed or now >= pod.confirmed + TRUST_MS or now >= lease[ENDS] then
    return false
  end
  if now >= lease[RENEW_AT] and renewal_count < MAX_RENEWALS then
    lease[RENEW_AT], pod.renewals[#pod.renewals + 1], renewal_count = math.huge, lease, renewal_count + 1
  end
  return true
end

-- Returns the tags of the sessions whose leases the caller must drop, as a set. Nil if no replica has answered.
function leases.check_in(post, handle, now)
  local lines, asked, renewed = {}, {}, {}
  forget_old_pods(now)
  for tag, pod in pairs(pods) do
    asked[tag], lines[#lines + 1] = pod, string.format("%s %.0f", tag, now - pod.confirmed)
    for _, lease in ipairs(pod.renewals) do
      if now < lease[ENDS] then
        renewed[#renewed + 1], lines[#lines + 1] = lease, lease[RENEWAL]
      end
    end
    pod.renewals = {}
  end
  renewal_count, last_check_in = 0, now
  local headers, answer = post(handle, "/proxy/v2/check-in", table.concat(lines, "\n"), TIMEOUT_MS)
  if headers[":status"] ~= "200" or not string.find(answer or "", "^void\n") then
    for _, lease in ipairs(renewed) do
      lease[RENEW_AT] = now
    end
    return nil
  end
  local void_sessions = {}
  for kind, tag in string.gmatch(answer, "(%a+) (%x+)") do
    if kind == "session" then
      void_sessions[tonumber(tag, 16)] = true
    elseif asked[tag] then
      void_pod(tag, asked[tag])
    end
  end
  for _, pod in pairs(asked) do
    pod.confirmed = pod.confirmed and now
  end
  for _, lease in ipairs(renewed) do
    extend(lease, now)
  end
  return void_sessions
end

function leases.session_of(lease)
  return lease[SESSION]
end

return leases
