import { startChat } from "./chat.js";
import { watchStatus } from "./status.js";

startChat();
watchStatus();
