// Programs on Node that have other processes or threads do their work: `workers.js NAME`.
const { spawn, spawnSync } = require("node:child_process");
const cluster = require("node:cluster");
const { once } = require("node:events");
const fs = require("node:fs");
const http = require("node:http");
const { setTimeout: sleep } = require("node:timers/promises");

const mark = () => fs.writeFileSync("mark", `${process.pid}\n`);

const programs = {
  // It runs a command for each job, with no deadline. One of them never ends.
  wedged_planner() {
    for (let job = 0; ; job++) {
      if (job === 30) mark();
      const plan = spawnSync("curl", ["-sS", `http://127.0.0.1:8100/${job < 30 ? "page" : "silent"}`]);
      console.log(job, plan.stdout.length);
    }
  },
  // Nobody reads the output of its children. One has more to say than the pipe holds, and so never exits.
  async unread_output() {
    setInterval(() => {}, 10_000); // As any service has some timer.
    for (let job = 0; ; job++) {
      if (job === 30) mark();
      await once(spawn("seq", [job < 30 ? "9" : "999999"]), "exit");
      console.log(job);
      await sleep(200);
    }
  },
  // Four reads that block take up all of Node's threads for files, and each page needs a file.
  full_thread_pool() {
    spawnSync("mkfifo", ["device"]);
    fs.writeFileSync("page", "hello");
    let visits = 0;
    const server = http.createServer(async (request, response) => {
      if (++visits === 15) {
        mark();
        for (let reader = 0; reader < 4; reader++) fs.readFile("device", console.log);
      }
      response.end(await fs.promises.readFile("page"));
    });
    server.listen(8000, "127.0.0.1");
  },
  // Healthy. The first process hands connections to two workers, and the visitors stop coming.
  idle_cluster() {
    if (cluster.isPrimary) {
      cluster.fork();
      cluster.fork();
    } else {
      http.createServer((request, response) => response.end("hello")).listen(8000, "127.0.0.1");
    }
  },
  // Healthy. Each request blocks the event loop for 2 s, and others always wait their turn.
  slow_handler() {
    const server = http.createServer((request, response) => {
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2000);
      response.end("hello");
    });
    server.listen(8000, "127.0.0.1");
  },
};

programs[process.argv[2]]();
