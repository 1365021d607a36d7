// Bundles the playground into the files that the gateway embeds. With --check, only verifies that they are current.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const root = fileURLToPath(new URL("..", import.meta.url));
const assets = join(root, "../../assets/playground");

const { outputFiles } = await build({
  absWorkingDir: root,
  entryPoints: [
    { in: "playground/index.html", out: "index" },
    { in: "playground/main.ts", out: "playground" },
    { in: "playground/styles/main.css", out: "playground" },
  ],
  loader: { ".html": "copy" },
  banner: { js: "// Generated from clients/typescript/playground by `npm run playground`." },
  bundle: true,
  minify: true,
  format: "esm",
  target: ["chrome123", "firefox121", "safari17.5"],
  outdir: assets,
  write: false,
});

for (const { path, contents } of outputFiles) {
  if (!process.argv.includes("--check")) {
    mkdirSync(assets, { recursive: true });
    writeFileSync(path, contents);
  } else if (!readFileSync(path).equals(contents)) {
    console.error(`assets/playground/${basename(path)} is stale: run \`npm run playground\` in clients/typescript`);
    process.exitCode = 1;
  }
}
