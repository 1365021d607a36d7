import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

// ESLint skips files outside its working directory, so `npm run lint` starts it in the repository's root.
// Each pattern therefore matches from there, and from this directory.
export default defineConfig(
  { ignores: ["**/dist", "**/target"] },
  js.configs.recommended,
  { files: ["**/*.{js,mjs}"], languageOptions: { globals: globals.node } },
  // These tests pass functions that run in the page.
  { files: ["**/test/browser/*.js", "**/test/support/microphone.js"], languageOptions: { globals: globals.browser } },
  {
    files: ["**/*.jsx"],
    languageOptions: {
      // The example's server defines `HAIP_URL` when it bundles the page.
      globals: { ...globals.browser, HAIP_URL: "readonly" },
      parserOptions: { ecmaFeatures: { jsx: true } },
    },
  },
  {
    files: ["**/*.ts"],
    extends: [typescript.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    rules: {
      "@typescript-eslint/restrict-template-expressions": ["error", { allowNumber: true }],
      "@typescript-eslint/no-confusing-void-expression": ["error", { ignoreArrowShorthand: true }],
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "Message text stays text.",
        })),
      ],
    },
  },
);
