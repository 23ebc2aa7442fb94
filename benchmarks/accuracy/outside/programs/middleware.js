// Servers on Node that answer late or never: `middleware.js forgotten_next|delayed_answers`.
const fs = require("node:fs");
const http = require("node:http");

const handlers = {
  // Once the session has expired, a middleware neither answers nor passes the request on.
  forgotten_next() {
    let visits = 0;
    const checkSession = (next) => {
      if (++visits < 20) next();
      else if (visits === 20) fs.writeFileSync("mark", `${process.pid}\n`);
    };
    return (request, response) => checkSession(() => response.end("hello"));
  },
  // Healthy. One route answers after 50 s, as it is meant to.
  delayed_answers() {
    return (request, response) => setTimeout(() => response.end("done"), request.url === "/news" ? 50_000 : 0);
  },
};

http.createServer(handlers[process.argv[2]]()).listen(8000, "127.0.0.1");
