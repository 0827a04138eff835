require 'broker'

abort "Ruby's own Queue has been changed" if Queue.include?(Thrift::Struct)

host, port, topic = ARGV
transport = Thrift::FramedTransport.new(Thrift::Socket.new(host, port.to_i))
transport.open
broker = Quire::Broker::Client.new(Thrift::BinaryProtocol.new(transport))

message = Quire::Message.new(headers: [Quire::Header.new(key: 'colour', value: 'red')])
broker.send(Quire::SendRequest.new(topic: topic, messages: [message]))
request = Quire::FetchRequest.new(positions: [Quire::Position.new(topic: topic)])
header = broker.receive(request)[0].messages[0].message.headers[0]
puts "#{header.key}=#{header.value}"
begin
  broker.describeTopic('absent')
rescue Quire::QuireError => e
  puts e.code
end
