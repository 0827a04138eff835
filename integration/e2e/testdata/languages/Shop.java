// A class in a package cannot name one that is in none.
package shop;

import io.github.quiremq.*;
import java.nio.charset.StandardCharsets;
import java.util.List;
import org.apache.thrift.protocol.TBinaryProtocol;
import org.apache.thrift.transport.TSocket;
import org.apache.thrift.transport.layered.TFramedTransport;

public class Shop {
  public static void main(String[] args) throws Exception {
    var transport = new TFramedTransport(new TSocket(args[0], Integer.parseInt(args[1])));
    transport.open();
    var broker = new Broker.Client(new TBinaryProtocol(transport));

    var header = new Header().setKey("colour").setValue("red".getBytes(StandardCharsets.UTF_8));
    broker.send(new SendRequest().setTopic(args[2]).setMessages(List.of(new Message().setHeaders(List.of(header)))));
    var request = new FetchRequest().setPositions(List.of(new Position().setTopic(args[2])));
    header = broker.receive(request).get(0).messages.get(0).message.headers.get(0);
    System.out.println(header.key + "=" + new String(header.getValue(), StandardCharsets.UTF_8));
    try {
      broker.describeTopic("absent");
    } catch (QuireError e) {
      System.out.println(e.code.getValue());
    }
  }
}
