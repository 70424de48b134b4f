// Runs each [statement, parameters] of its input through node-postgres, and prints the rows of each, or its error.
const { readFileSync } = require("node:fs");
const { Client } = require("pg");

// JSON has no dates or bytes, so the input marks them.
const revive = (_, value) => (value?.date ? new Date(value.date) : value?.hex ? Buffer.from(value.hex, "hex") : value);

async function main() {
  const client = new Client();
  await client.connect();
  const answers = [];
  for (const [text, values] of JSON.parse(readFileSync(0, "utf8"), revive)) {
    const result = await client.query({ text, values, rowMode: "array" }).catch((error) => ({ error }));
    answers.push(result.error?.message ?? (result.command === "INSERT" ? result.rowCount : result.rows));
  }
  await client.end();
  console.log(JSON.stringify(answers));
}

main();
