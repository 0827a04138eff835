#include <iostream>
#include <thrift/protocol/TBinaryProtocol.h>
#include <thrift/transport/TBufferTransports.h>
#include <thrift/transport/TSocket.h>

#include "Broker.h"

using namespace apache::thrift;

// A program's own types must not clash with the generated ones.
struct Message {};

int main(int, char** args) {
  auto socket = std::make_shared<transport::TSocket>(args[1], std::stoi(args[2]));
  auto framed = std::make_shared<transport::TFramedTransport>(socket);
  framed->open();
  quire::BrokerClient broker(std::make_shared<protocol::TBinaryProtocol>(framed));

  quire::Header header;
  header.key = "colour";
  header.__set_value("red");
  quire::SendRequest send;
  send.topic = args[3];
  send.messages.emplace_back().headers.push_back(header);
  std::vector<quire::Receipt> receipts;
  broker.send(receipts, send);

  quire::FetchRequest fetch;
  fetch.positions.emplace_back().topic = args[3];
  std::vector<quire::Received> received;
  broker.receive(received, fetch);
  header = received.at(0).messages.at(0).message.headers.at(0);
  std::cout << header.key << "=" << header.value << "\n";
  try {
    quire::TopicDescription description;
    broker.describeTopic(description, "absent");
  } catch (const quire::QuireError& e) {
    std::cout << static_cast<int>(e.code) << "\n";
  }
}
