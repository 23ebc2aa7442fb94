// Programs on Node that have other processes do their work: `workers.js NAME`.
const { spawnSync } = require("node:child_process");
const cluster = require("node:cluster");
const fs = require("node:fs");
const http = require("node:http");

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
  // Healthy. The first process hands connections to two workers, and the visitors stop coming.
  idle_cluster() {
    if (cluster.isPrimary) {
      cluster.fork();
      cluster.fork();
    } else {
      http.createServer((request, response) => response.end("hello")).listen(8000, "127.0.0.1");
    }
  },
};

programs[process.argv[2]]();
