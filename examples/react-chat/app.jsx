import { lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import { HaipChatTransport, useHaipChat } from "haip-gateway-client/react";
import { StrictMode, useState } from "react";
import { createRoot } from "react-dom/client";

const transport = new HaipChatTransport({
  url: HAIP_URL,
  agent: "chat",
  token: async () => (await fetch("/api/token")).text(),
});

function App({ chatId }) {
  const { messages, status, error, sendMessage, regenerate, stop, addToolApprovalResponse } = useHaipChat({
    id: chatId,
    transport,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
  });
  const [editedMessage, setEditedMessage] = useState();
  const isBusy = status === "submitted" || status === "streaming";

  function submitMessage(event) {
    event.preventDefault();
    const { text, image } = event.target.elements;
    const files = image.files.length ? image.files : editedMessage?.parts.filter(({ type }) => type === "file");
    sendMessage({ text: text.value, files, messageId: editedMessage?.id });
    setEditedMessage(undefined);
    event.target.reset();
  }

  return (
    <main>
      {messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, index) => (
            <Part key={index} part={part} onApproval={addToolApprovalResponse} />
          ))}
          {message.role === "user" && !isBusy && <button onClick={() => setEditedMessage(message)}>Edit</button>}
        </article>
      ))}
      {error && (
        <div role="alert">
          {error.message} <button onClick={() => regenerate()}>Retry</button>
        </div>
      )}
      <form key={editedMessage?.id} onSubmit={submitMessage}>
        <input
          name="text"
          aria-label="Message"
          placeholder='Try "tell me a story" or "refund my order"'
          defaultValue={editedMessage?.parts.find(({ type }) => type === "text")?.text}
          autoComplete="off"
          autoFocus
          required
        />
        <input name="image" aria-label="Image" type="file" accept="image/*" />
        <button disabled={isBusy}>Send</button>
        <button type="button" disabled={!isBusy} onClick={stop}>
          Stop
        </button>
      </form>
    </main>
  );
}

function Part({ part, onApproval }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "file") return <img src={part.url} alt={part.filename} />;
  if (part.state !== "approval-requested") return null;
  return (
    <div>
      Refund order {part.input.orderId}?
      <button onClick={() => onApproval({ id: part.approval.id, approved: true })}>Approve</button>
      <button onClick={() => onApproval({ id: part.approval.id, approved: false })}>Deny</button>
    </div>
  );
}

// The URL names the conversation, so that a reload or another tab shows the same one.
if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);

createRoot(document.getElementById("root")).render(
  <StrictMode>
    <App chatId={location.hash.slice(1)} />
  </StrictMode>,
);
