// Loaded into Azurite's process before Azurite itself.
const path = require("path");

// Garbage collection can freeze Azurite for half a minute after a burst, so put it off.
const LONGEST_TIMER_MS = 2 ** 31 - 1;
for (const service of ["queue", "blob"]) {
  const constants = require(path.join(path.dirname(process.argv[1]), service, "utils/constants"));
  constants.DEFAULT_GC_INTERVAL_MS = LONGEST_TIMER_MS;
}

// The parent holds the other end of stdin, so this ends us however the parent ends.
process.stdin.on("end", () => process.kill(process.pid, "SIGKILL")).resume();
