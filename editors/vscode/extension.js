// Starts `rewrite lsp`. Only the user's own settings, never a workspace's, say what is run.
const path = require("path");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

function serverCommand(context) {
  const settings = vscode.workspace.getConfiguration("rewrite");
  const workspace = vscode.workspace.isTrusted ? vscode.workspace.workspaceFolders?.[0] : undefined;
  const folder = workspace?.uri.fsPath ?? context.extensionPath;
  const imports = vscode.workspace.isTrusted ? settings.get("imports") : [];
  const name = settings.get("path");
  return {
    command: /[\\/]/.test(name) ? path.resolve(folder, name) : name,
    args: [
      "lsp",
      ...imports.map((module) => `--import=${module}`),
      ...settings.get("params").map((param) => `--param=${param}`),
    ],
    // Windows looks for a command in the working directory, and Python may look there for modules.
    options: { cwd: imports.length ? folder : context.extensionPath },
  };
}

async function start(context, outputChannel) {
  await deactivate();
  const server = serverCommand(context);
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "rewrite" }));
  client = new LanguageClient("rewrite", "Rewrite rules", server, { documentSelector, outputChannel });
  try {
    await client.start();
  } catch {
    vscode.window.showErrorMessage(
      `\`${server.command} lsp\` did not start; its output says why. ` +
        "Install rewrite with its `lsp` extra, and set `rewrite.path` in your user settings.",
    );
  }
}

function activate(context) {
  const output = vscode.window.createOutputChannel("Rewrite rules");
  let last = Promise.resolve();
  const restart = () => (last = last.then(() => start(context, output)));
  context.subscriptions.push(
    output,
    vscode.commands.registerCommand("rewrite.restart", restart),
    vscode.workspace.onDidGrantWorkspaceTrust(restart),
    vscode.workspace.onDidChangeConfiguration((e) => e.affectsConfiguration("rewrite") && restart()),
  );
  return restart();
}

async function deactivate() {
  // A server that is slow to stop is killed by the client, which then reports a timeout.
  if (client?.isRunning()) await client.stop().catch(() => {});
}

module.exports = { activate, deactivate };
