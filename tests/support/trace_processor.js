// Runs the engine of Perfetto's UI under Node: RPC messages in on stdin, the replies out on stdout.
// The bundle expects a web worker, so it is given the little that it uses of one, and no sign of Node.
"use strict";
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const { argv, stdout } = process;
const bundle = argv[2];
delete globalThis.process;
globalThis.self = globalThis;
globalThis.WorkerGlobalScope = class {};
globalThis.location = { href: "file:///engine_bundle.js" };
globalThis.XMLHttpRequest = class {
  open(method, name) {
    this.name = path.basename(name);
  }
  send() {
    this.response = fs.readFileSync(path.join(bundle, this.name));
  }
};
console.log = console.error;
vm.runInThisContext(fs.readFileSync(path.join(bundle, "engine_bundle.js"), "utf8"));

// The engine finishes starting in a promise.
setImmediate(() => {
  const port = { postMessage: (reply) => stdout.write(reply) };
  self.onmessage({ data: port });
  port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) });
});
