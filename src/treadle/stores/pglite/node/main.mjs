// Usage: node main.mjs FOLDER SOCKET. Prints "ready" once it listens, and ends when its input does.
import fs from "node:fs";
import net from "node:net";
import path from "node:path";
import { Worker } from "node:worker_threads";
import { PGlite } from "@electric-sql/pglite";
import { Session } from "./session.mjs";

const [folder, socket] = process.argv.slice(2);
const data = path.join(folder, "data");
const unfinished = path.join(folder, "creating");

// A service manager signals every process at once, and the owner still has outcomes to write.
for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, () => {});
process.on("exit", () => fs.rmSync(path.dirname(socket), { recursive: true, force: true }));
// A long statement blocks this thread, so another watches the owner too.
new Worker(new URL("./watchdog.mjs", import.meta.url), { workerData: { owner: process.ppid, socket } }).unref();

if (fs.existsSync(unfinished)) fs.rmSync(data, { recursive: true, force: true });
if (!fs.existsSync(data)) fs.writeFileSync(unfinished, "");
const database = await PGlite.create(data);
fs.rmSync(unfinished, { force: true });

const session = await Session.open(database);
net.createServer((connection) => session.accept(connection)).listen(socket, () => console.log("ready"));
process.stdin.resume().on("end", async () => {
  await database.close();
  process.exit(0);
});
